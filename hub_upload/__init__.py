"""The `hybridlm` command: export, verify and upload remote-code repos."""
