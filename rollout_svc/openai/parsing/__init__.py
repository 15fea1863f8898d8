"""Reads reasoning and tool calls out of a reply, in time that is linear in its length.

Transformers' response parser takes quadratic time on some replies, and reads no Python calls.
"""
