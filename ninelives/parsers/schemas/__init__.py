"""Turns the JSON schemas that clients send into those that llguidance compiles and jsonschema validates.

A client can make this slow, so it runs only in the grammar sandbox, and then in the worker.
"""
