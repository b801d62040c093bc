"""What sequences keep between passes."""
