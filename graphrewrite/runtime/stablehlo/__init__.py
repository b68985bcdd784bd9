"""StableHLO, the language of the programs in an XlaCallModule."""
