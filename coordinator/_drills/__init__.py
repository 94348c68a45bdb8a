"""Failover drills: real candidates, real faults, and a checker that judges what happened."""
