//! COPY.

mod from;
mod to;
