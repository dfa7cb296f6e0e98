"""Any torch module, by autograd: the reference that the other engines must equal."""
