"""Deploys bundles: over SSH to Linux boards, and to SD cards for bare-metal boards."""
