"""Plans that divide a model between processes."""
