notion: {}
policy:
  # Some cases make changes. Use an integration that has nothing shared with it but the test page.
  allow: [notion_write]
