"""ProxyTSPRD's spellings, which are translated here and go no further in."""
