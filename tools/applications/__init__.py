"""The benchmark of public applications. `manifest.json` lists them."""
