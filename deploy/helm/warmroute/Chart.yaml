apiVersion: v2
name: warmroute
description: A KV-cache-aware router and gateway, with its fleet of vLLM workers
version: 0.2.0
appVersion: 0.2.0
