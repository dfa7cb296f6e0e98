"""What every layer may use: errors, atomic files, optional imports, the machine, signals and the order."""
