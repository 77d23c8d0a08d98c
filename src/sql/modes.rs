//! The modes of BEGIN and SET TRANSACTION.

use std::fmt;

use super::text::Text;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Level {
    ReadUncommitted,
    ReadCommitted,
    RepeatableRead,
    Serializable,
}

/// Each is absent where it is left as it was.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Modes {
    pub level: Option<Level>,
    pub read_only: Option<bool>,
    pub deferrable: Option<bool>,
}

impl Level {
    const ALL: [Self; 4] = [Self::ReadUncommitted, Self::ReadCommitted, Self::RepeatableRead, Self::Serializable];

    fn name(self) -> &'static str {
        match self {
            Self::ReadUncommitted => "read uncommitted",
            Self::ReadCommitted => "read committed",
            Self::RepeatableRead => "repeatable read",
            Self::Serializable => "serializable",
        }
    }

    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|level| level.name() == name)
    }
}

impl Modes {
    /// Reads from here to the statement's end.
    pub(super) fn read(text: &Text<'_>, start: usize) -> Option<Self> {
        let (mut modes, mut at) = (Self::default(), start);
        while at < text.len() {
            at = if at == start { at } else { text.skip(at, &[","]) };
            at = if let Some(at) = text.after(at, "isolation level") {
                modes.level = Level::ALL.into_iter().find(|level| text.after(at, level.name()).is_some());
                text.after(at, modes.level?.name())?
            } else if let Some(end) = text.after_any(at, &["read only", "read write"]) {
                modes.read_only = Some(text.is(at + 1, "only"));
                end
            } else {
                modes.deferrable = Some(!text.is(at, "not"));
                text.after_any(at, &["deferrable", "not deferrable"])?
            };
        }
        Some(modes)
    }

    pub fn is_empty(self) -> bool {
        self == Self::default()
    }

    pub fn or(self, earlier: Self) -> Self {
        Self {
            level: self.level.or(earlier.level),
            read_only: self.read_only.or(earlier.read_only),
            deferrable: self.deferrable.or(earlier.deferrable),
        }
    }
}

/// As SQL, each mode after a space.
impl fmt::Display for Modes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.level.map_or(Ok(()), |level| write!(f, " isolation level {}", level.name()))?;
        f.write_str(self.read_only.map_or("", |only| if only { " read only" } else { " read write" }))?;
        f.write_str(self.deferrable.map_or("", |is| if is { " deferrable" } else { " not deferrable" }))
    }
}
