//! Transfers under random faults.
