"""Tables as people save them: from bytes to cells, and from cells to times, labels and numbers."""
