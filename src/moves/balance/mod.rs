//! Choosing the moves that even out the data.
