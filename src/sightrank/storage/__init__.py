"""Persistence between queries and processes: the bounded cache, the records and the index. Start at `store.Store`."""
