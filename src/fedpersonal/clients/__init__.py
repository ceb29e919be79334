"""The client side: message handlers, and each method's local half."""
