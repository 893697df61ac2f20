"""Agents on scripted models, whose replies ``make recordings`` saves. No test imports these."""
