apiVersion: v2
name: chordal
description: LLM agents as durable Celery tasks, with retrieval, parallel calls and approvals.
type: application
version: 0.1.0
appVersion: "0.1.0"
kubeVersion: ">=1.27.0-0"
