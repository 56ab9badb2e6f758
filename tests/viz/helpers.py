"""What several test files share."""

MARKUP = "a <b> & <!-- c </script> &amp; %{x} 你好"
