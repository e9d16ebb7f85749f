"""Programs that use Headwater."""
