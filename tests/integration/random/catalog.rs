//! What the generator knows of the shop.

use Kind::*;

/// A type, narrowed by what its values mean, so that predicates and joins match some rows.
/// Equal values of one kind always look the same, so it never matters which of them Postgres keeps.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    UserId,
    OrderId,
    ProductId,
    Small,
    /// `numeric` with a scale of exactly 2.
    Money,
    Float,
    Word,
    Country,
    Coupon,
    /// Text under an ICU collation.
    Name,
    /// Text under the C collation.
    Email,
    Status,
    Bool,
    Date,
    Instant,
    Timestamp,
    Span,
    Token,
    Tags,
    Json,
    /// The exception: any other result, such as an average. It is shown, but never grouped or chosen among.
    Loose,
}

impl Kind {
    /// Kinds of one family can be compared and mixed.
    pub fn family(self) -> Self {
        match self {
            UserId | OrderId | ProductId => Small,
            Country | Coupon => Word,
            other => other,
        }
    }

    pub fn is_text(self) -> bool {
        matches!(self.family(), Word | Name | Email)
    }

    pub fn has_min_and_max(self) -> bool {
        !matches!(self, Bool | Token | Json | Loose)
    }

    /// Roughly how many rows of a table there are for each one that equals a given value.
    pub fn spread(self) -> f64 {
        match self {
            OrderId | Money | Instant | Timestamp | Email | Token => 50.0,
            UserId | Date | Float => 15.0,
            ProductId | Coupon | Name => 10.0,
            _ => 3.0,
        }
    }

    pub fn sql_type(self) -> &'static str {
        match self {
            UserId | OrderId => "bigint",
            ProductId | Small => "int",
            Money | Loose => "numeric",
            Float => "float8",
            Word | Country | Coupon | Name | Email => "text",
            Status => "order_status",
            Bool => "boolean",
            Date => "date",
            Instant => "timestamptz",
            Timestamp => "timestamp",
            Span => "interval",
            Token => "uuid",
            Tags => "text[]",
            Json => "jsonb",
        }
    }
}

pub struct Table {
    pub name: &'static str,
    pub rows: f64,
    /// How likely a query is to use it.
    pub weight: u32,
    /// How many leading columns are the primary key; none in a view. A sharded table's key is its first column.
    pub primary_key: usize,
    pub columns: &'static [(&'static str, Kind)],
}

#[rustfmt::skip]
pub const TABLES: &[Table] = &[
    Table { name: "users", rows: 40.0, weight: 8, primary_key: 1, columns: &[
        ("id", UserId), ("email", Email), ("name", Name), ("country", Country), ("joined", Date),
        ("referrer", UserId), ("prefs", Json),
    ] },
    Table { name: "orders", rows: 80.0, weight: 10, primary_key: 2, columns: &[
        ("user_id", UserId), ("id", OrderId), ("status", Status), ("total", Money), ("weight", Float),
        ("placed_at", Instant), ("lead_time", Span), ("gift", Bool), ("note", Word),
    ] },
    Table { name: "order_items", rows: 160.0, weight: 4, primary_key: 3, columns: &[
        ("user_id", UserId), ("order_id", OrderId), ("line", Small), ("product_id", ProductId), ("qty", Small),
    ] },
    Table { name: "payments", rows: 55.0, weight: 5, primary_key: 2, columns: &[
        ("user_id", UserId), ("id", Small), ("order_id", OrderId), ("amount", Money), ("method", Word),
    ] },
    Table { name: "reviews", rows: 30.0, weight: 4, primary_key: 2, columns: &[
        ("product_id", ProductId), ("user_id", UserId), ("stars", Small), ("body", Word),
    ] },
    Table { name: "logins", rows: 25.0, weight: 2, primary_key: 1, columns: &[
        ("token", Token), ("user_id", UserId), ("seen", Timestamp),
    ] },
    Table { name: "coupons", rows: 32.0, weight: 1, primary_key: 1, columns: &[("code", Coupon), ("percent", Small)] },
    Table { name: "countries", rows: 9.0, weight: 2, primary_key: 1, columns: &[
        ("code", Country), ("name", Word), ("region", Word),
    ] },
    Table { name: "products", rows: 12.0, weight: 3, primary_key: 1, columns: &[
        ("id", ProductId), ("name", Word), ("price", Money), ("tags", Tags),
    ] },
    Table { name: "flagged", rows: 8.0, weight: 2, primary_key: 1, columns: &[("user_id", UserId), ("reason", Word)] },
    Table { name: "big_orders", rows: 16.0, weight: 2, primary_key: 0, columns: &[
        ("user_id", UserId), ("id", OrderId), ("total", Money),
    ] },
    Table { name: "status_counts", rows: 5.0, weight: 1, primary_key: 0, columns: &[("status", Status), ("n", Small)] },
];
