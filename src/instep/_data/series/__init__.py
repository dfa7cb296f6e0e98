"""From rows as a file has them to regular series: keys, missing codes, repeats and gaps."""
