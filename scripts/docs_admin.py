"""A Griffe extension: each of `Admin`'s methods is documented by the operation that it wraps."""

import griffe


class AdminMethods(griffe.Extension):
    def on_package(self, *, pkg, **_):
        admin = pkg["admin.Admin"]
        for name, operation in pkg["_admin.operations.Operations"].functions.items():
            if name in admin.attributes:
                admin.del_member(name)
                admin.set_member(name, griffe.Alias(name, operation))
