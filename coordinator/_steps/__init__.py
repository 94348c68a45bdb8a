"""Steps that happen once, and their undoing, for tasks and for queue handlers alike.

Two things are joined here. The *records*, in the database of the effects, say which steps have
committed and which failures led to them. One *pass* through the user's code knows how to undo
the steps that it reaches. Only the records survive a crash.
"""
