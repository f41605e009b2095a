"""Running an agent over many rows. It sits above the client, and uses nothing below it."""
