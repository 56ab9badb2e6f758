"""From text and chats to examples."""
