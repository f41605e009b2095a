capabilities: [office_tools]
policy:
  deny: [shred]
agents:
  reader: {only: [add, release]}
