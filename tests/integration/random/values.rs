//! Constants, as literals and as parameters.

use serde_json::{Value, json};

use super::catalog::Kind::{self, *};
use super::generator::Generator;

impl Generator {
    fn value(&self, kind: Kind) -> Value {
        let one_of = |values: &str| json!(self.any(values.split('|')));
        match kind {
            UserId if self.chance(0.8) => json!(self.favourite_user),
            UserId => json!(self.between(-1, 45)),
            OrderId => json!(self.between(1, 80)),
            ProductId => json!(self.between(1, 13)),
            Small => json!(self.between(0, 5)),
            Money | Loose => json!(format!("{}.{:02}", self.between(0, 450), self.between(0, 99))),
            Float => one_of("0|12.5|100|250.125|400|NaN|Infinity"),
            Word => one_of("card|cash|wire|fine|fraud|Asia|Europe||leave at door|it's|back\\slash|a''b|$1; --"),
            Country => one_of("JP|JP|DE|US|FR|AQ|XX"),
            Coupon => one_of("SAVE1|SAVE7|SAVE12|SAVE29|O'Brien|Zoë|none"),
            Name => one_of("alice|Alice|Bob|Émile|eve a|Zoë|d|_x"),
            Email => one_of("B|Z|_|a|c1"),
            Status => one_of("placed|paid|shipped|delivered|cancelled"),
            Bool => one_of("true|false"),
            Date => json!(format!("{}-{:02}-15", self.between(2024, 2025), self.between(1, 12))),
            Instant => json!(format!("2026-01-{:02} 12:00+00", self.between(1, 30))),
            Timestamp => json!(format!("2026-01-{:02} 06:00", self.between(1, 30))),
            Span => one_of("1 mon|29 days|36 hours|2 days|-3 days"),
            Token => json!(format!("00000000-0000-0000-0000-{:012x}", self.between(0, 22))),
            Tags => one_of("{a}|{b,c}|{e,a}|{}"),
            Json => one_of(r#"{"theme": "dark"}|{"n": 3}|{}"#),
        }
    }

    fn spell(&self, value: Value) -> String {
        match value {
            value if self.chance(self.parameter_share) => self.parameter(value),
            Value::String(text) if self.chance(0.05) => format!("$q${text}$q$"),
            Value::String(text) => format!("'{}'", text.replace('\'', "''")),
            number => number.to_string(),
        }
    }

    /// A constant that has its type wherever it stands.
    pub fn constant(&self, kind: Kind) -> String {
        // Postgres folds `coalesce(total, NULL)` before it describes a portal, which then shows the column's precision.
        let value = if self.chance(0.03) && kind != Money { "NULL".to_owned() } else { self.spell(self.value(kind)) };
        match kind {
            _ if value.parse::<u32>().is_ok() && self.chance(0.8) => value,
            Money | Bool if value.starts_with('\'') => value.replace('\'', ""),
            _ if value.starts_with('-') || self.chance(0.2) => format!("CAST({value} AS {})", kind.sql_type()),
            _ => format!("{value}::{}", kind.sql_type()),
        }
    }

    /// A constant that may take its type from what it is compared with or assigned to.
    pub fn operand(&self, kind: Kind) -> String {
        match self.value(kind) {
            _ if self.chance(0.2) => self.constant(kind),
            Value::Number(number) if self.chance(0.08) => format!("'{number}'"),
            value => self.spell(value),
        }
    }

    pub fn array(&self, kind: Kind) -> String {
        if self.chance(self.parameter_share) {
            format!("{}::{}[]", self.parameter(self.several(1, 4, || self.value(kind)).into()), kind.sql_type())
        } else {
            format!("ARRAY[{}]", self.several(1, 4, || self.constant(kind)).join(", "))
        }
    }

    pub fn row_count(&self, low: i64, high: i64) -> String {
        self.spell(json!(self.between(low, high)))
    }
}
