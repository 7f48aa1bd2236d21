version: v2
lint:
  use: [BASIC]
breaking:
  use: [FILE]
