agents:
  writer: {description: Writes files., system: You write., capabilities: [write_file]}
