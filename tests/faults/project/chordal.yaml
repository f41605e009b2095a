capabilities: [fault_tools]
policy:
  allow: ["pay*"]
