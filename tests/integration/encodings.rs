//! Client encodings and styles.
