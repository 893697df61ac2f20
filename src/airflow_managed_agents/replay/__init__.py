"""The rules of durable replay. Events go in and decisions come out; nothing here does I/O or reads a clock."""
