"""SQLite and PostgreSQL as stores: one set of tables and statements, and a driver for each."""
