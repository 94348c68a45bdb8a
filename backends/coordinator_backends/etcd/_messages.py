"""The part of etcd's gRPC API that we use.

The descriptors live in a pool of their own, so they cannot clash with another etcd client's. Only
field numbers and wire types have to match etcd's: its enums are plain integers here, and each
`oneof` is a set of optional fields.
"""

from dataclasses import dataclass
from typing import Any

from google.protobuf import descriptor_pb2, message_factory

# name:number:type, where a type ending in * is repeated.
_SCHEMA = {
    "Empty": "",
    "Header": "cluster_id:1:uint64 member_id:2:uint64 revision:3:int64 raft_term:4:uint64",
    "Reply": "header:1:Header",
    "KeyValue": "key:1:bytes create_revision:2:int64 mod_revision:3:int64 value:5:bytes "
    "lease:6:int64",
    "Range": "key:1:bytes range_end:2:bytes limit:3:int64 revision:4:int64 sort_order:5:int32 "
    "sort_target:6:int32 keys_only:8:bool max_create_revision:13:int64",
    "RangeReply": "header:1:Header kvs:2:KeyValue* more:3:bool",
    "Put": "key:1:bytes value:2:bytes lease:3:int64",
    "Delete": "key:1:bytes range_end:2:bytes",
    "Compare": "target:2:int32 key:3:bytes create_revision:5:int64 mod_revision:6:int64",
    "Operation": "range:1:Range put:2:Put delete:3:Delete",
    "Result": "range:1:RangeReply",
    "Txn": "compare:1:Compare* success:2:Operation* failure:3:Operation*",
    "TxnReply": "header:1:Header succeeded:2:bool results:3:Result*",
    "Grant": "ttl:1:int64",
    "LeaseId": "id:1:int64",
    "LeaseReply": "header:1:Header id:2:int64 ttl:3:int64",
    "WatchCreate": "key:1:bytes range_end:2:bytes filters:5:int32* watch_id:7:int64",
    "WatchCancel": "watch_id:1:int64",
    "Watch": "create:1:WatchCreate cancel:2:WatchCancel",
    "Event": "kv:2:KeyValue",
    "WatchReply": "watch_id:2:int64 created:3:bool canceled:4:bool events:11:Event*",
    "Login": "name:1:string password:2:string",
    "LoginReply": "token:2:string",
    "StatusReply": "header:1:Header version:2:string db_size:3:int64 leader:4:uint64 "
    "errors:8:string* is_learner:10:bool quota:12:int64",
    "Member": "id:1:uint64 name:2:string is_learner:5:bool",
    "MembersReply": "members:2:Member*",
}

CREATED, MODIFIED = 1, 2
"""What a `Compare` tests for equality."""
DESCENDING, BY_CREATION = 2, 2
NO_PUTS = 0


def _build() -> dict[str, Any]:
    kinds = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name=f"{__name__}.proto", package=__name__)
    for name, fields in _SCHEMA.items():
        message = file.message_type.add(name=name)
        for text in fields.split():
            field_name, number, kind = text.rstrip("*").split(":")
            label = kinds.LABEL_REPEATED if text.endswith("*") else kinds.LABEL_OPTIONAL
            field = message.field.add(name=field_name, number=int(number), label=label)
            if kind in _SCHEMA:
                field.type, field.type_name = kinds.TYPE_MESSAGE, f".{__name__}.{kind}"
            else:
                field.type = getattr(kinds, f"TYPE_{kind.upper()}")
    # This call makes the pool, and is also in protobuf 3.20, to which etcd3 holds its users.
    classes = message_factory.GetMessages([file])
    return {name: classes[f"{__name__}.{name}"] for name in _SCHEMA}


_CLASSES = _build()


@dataclass(frozen=True, slots=True)
class Method:
    """A request is given as a dict of fields, with dicts for the messages inside it."""

    name: str
    request: str
    reply: str
    streams: bool = False

    @property
    def path(self) -> str:
        return f"/etcdserverpb.{self.name}"

    def encode(self, fields: dict[str, Any]) -> bytes:
        data: bytes = _CLASSES[self.request](**fields).SerializeToString()
        return data

    def decode(self, data: bytes) -> Any:
        return _CLASSES[self.reply].FromString(data)


RANGE = Method("KV/Range", "Range", "RangeReply")
DELETE = Method("KV/DeleteRange", "Delete", "Reply")
TXN = Method("KV/Txn", "Txn", "TxnReply")
GRANT = Method("Lease/LeaseGrant", "Grant", "LeaseReply")
REVOKE = Method("Lease/LeaseRevoke", "LeaseId", "Reply")
KEEP_ALIVE = Method("Lease/LeaseKeepAlive", "LeaseId", "LeaseReply", streams=True)
WATCH = Method("Watch/Watch", "Watch", "WatchReply", streams=True)
LOGIN = Method("Auth/Authenticate", "Login", "LoginReply")
STATUS = Method("Maintenance/Status", "Empty", "StatusReply")
MEMBERS = Method("Cluster/MemberList", "Empty", "MembersReply")


def under(prefix: bytes) -> dict[str, Any]:
    """The fields that select every key with a prefix, which must end in a separator."""
    return {"key": prefix, "range_end": prefix[:-1] + bytes([prefix[-1] + 1])}
