"""The HTTP server, the terminal chat and the lm-eval model. No export carries this folder."""
