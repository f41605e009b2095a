models:
  elsewhere: {api_key_env: A_KEY_THAT_IS_NOT_SET}
policy: {hold_seconds: 86400}
schedules:
  report: {cron: "@daily", task: {prompt: Write the report., model: elsewhere, search: 0}}
