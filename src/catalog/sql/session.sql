-- What a session carries from machine to machine: its time and its sequence values.

-- A reader must lock the gate before it takes a snapshot, which calling a function would do. This is
-- the least privilege that lets it, and the table has no column to update.
GRANT UPDATE ON keyway.gate TO PUBLIC;
