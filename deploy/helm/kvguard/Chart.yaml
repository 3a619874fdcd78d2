apiVersion: v2
name: kvguard
description: SGLang replicas that tenants can share, behind nginx, kvguard's edge and a router that routes blindly
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.25.0-0"
