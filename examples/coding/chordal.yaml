agents:
  coder:
    description: Makes failing tests pass.
    system: Run `python -B -m unittest`, mend the code and not the tests, and run it again.
    capabilities: [run_command, read_file, edit_file]
    only: [run_command, read_file, edit_file]

policy:
  autonomy: proactive
  allow: ["run_command(python -B -m unittest)"]
