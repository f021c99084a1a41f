"""Read NONMEM-style dosing tables: event columns, censoring columns, warnings, and the timeline of doses."""
