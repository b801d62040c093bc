"""Every private name of another library that we rely on, and every patch of one."""
