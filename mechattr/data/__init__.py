"""The one way in for data: any source to rows, and each cell to what it holds."""
