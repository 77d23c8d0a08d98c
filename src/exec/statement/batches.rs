//! Read batches.

pub mod eligibility;
