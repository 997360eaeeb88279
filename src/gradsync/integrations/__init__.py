"""gradsync in place of DDP inside other frameworks. `import gradsync` loads none of them."""
