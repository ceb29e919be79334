"""Sums over nodes of which the server learns no single part: Bonawitz et al. 2017, figure 4.

This is its variant for a server that is honest but curious. Nothing here sends a message.
"""
