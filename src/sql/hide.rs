//! Gives sqlparser tokens that it reads as Postgres would.
//!
//! Literals, type names and the clauses that it can't read are replaced by markers, each naming the
//! range of tokens that it hides. The binder restores them from the client's own text, so that
//! nothing of theirs passes through sqlparser's printer.

use std::ops::Range;

use sqlparser::keywords::Keyword;
use sqlparser::tokenizer::{Token, Word};

use super::lex::Kind;
use super::lists::long_list;
use super::text::Text;

pub const MARK: char = '\u{1}';

/// The words with a meaning in Postgres's queries. sqlparser's other keywords are ordinary names there.
const KEYWORDS: &str = "all and any array as asc at between both by case cast collate conflict constraint cross cube \
    default delete desc distinct do else end escape except exists extract false fetch filter first for from full \
    group grouping having ilike in inner insert intersect into is join last lateral leading left like limit matched \
    materialized merge natural next normalized not nothing null nulls offset on only or order ordinality outer over \
    overlaps overlay overriding partition placing position recursive returning right rollup row rows select set sets \
    similar some source substring system target then ties time to trailing trim true union unknown update user using \
    value values when where window with within zone";

/// Keywords after which an operand, not an operator, comes.
const BEFORE_OPERAND: &[&str] = &[
    "select",
    "where",
    "and",
    "or",
    "not",
    "when",
    "then",
    "else",
    "case",
    "on",
    "by",
    "having",
    "between",
    "like",
    "ilike",
    "from",
    "distinct",
    "all",
    "limit",
    "offset",
    "returning",
    "zone",
    "(",
    "[",
    ",",
    ":",
];

const VALUE_WORDS: &[&str] = &[
    "current_date",
    "current_time",
    "current_timestamp",
    "localtime",
    "localtimestamp",
    "current_user",
    "current_role",
    "session_user",
    "system_user",
    "current_catalog",
    "current_schema",
    "user",
];

/// The functions that have a grammar of their own.
pub const SPECIAL_FORMS: &[&str] = &[
    "collation",
    "json",
    "json_array",
    "json_exists",
    "json_object",
    "json_query",
    "json_serialize",
    "json_table",
    "json_value",
    "substring",
    "xmlattributes",
    "xmlelement",
    "xmlexists",
    "xmlforest",
    "xmlnamespaces",
    "xmlparse",
    "xmlpi",
    "xmlroot",
    "xmlserialize",
    "xmltable",
];

const OTHER_TESTS: &[&str] = &["document", "nfc normalized", "nfd normalized", "nfkc normalized", "nfkd normalized"];

const INTERVAL_FIELDS: &[&str] = &["year", "month", "day", "hour", "minute", "second"];

fn marker(range: Range<usize>) -> String {
    format!("{MARK}{}:{}{MARK}", range.start, range.end)
}

/// The tokens that a marker hides.
pub fn hidden_range(marker: &str) -> Option<Range<usize>> {
    let (start, end) = marker.strip_prefix(MARK)?.strip_suffix(MARK)?.split_once(':')?;
    Some(start.parse().ok()?..end.parse().ok()?)
}

fn is_keyword(word: &str) -> bool {
    static SORTED: std::sync::LazyLock<Vec<&str>> = std::sync::LazyLock::new(|| KEYWORDS.split(' ').collect());
    SORTED.binary_search_by(|keyword| keyword.bytes().cmp(word.bytes().map(|byte| byte.to_ascii_lowercase()))).is_ok()
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Inside {
    #[default]
    Other,
    Cast,
    Window,
    ColumnDefinitions,
    /// ROLLUP, CUBE or GROUPING SETS.
    Sets,
}

/// What is known within one pair of parentheses.
#[derive(Default)]
struct Level {
    inside: Inside,
    in_window_clause: bool,
    in_assignments: bool,
    /// The set at hand was given a parenthesis, which is yet to be closed.
    in_added_list: bool,
    /// The ON before which the parenthesis that was put around MERGE's source is to be closed.
    merge_condition: Option<usize>,
    open_brackets: usize,
    /// Locking clauses. Postgres takes them before LIMIT too, sqlparser only after it.
    deferred: Vec<Token>,
}

struct Hider<'a> {
    text: &'a Text<'a>,
    out: Vec<Token>,
    level: Level,
    enclosing: Vec<Level>,
}

/// If set, a long list of constants is one marker, and these ranges of tokens are left out.
pub type Abridged<'a> = Option<&'a [Range<usize>]>;

/// Each with the position of the token that it was made for.
pub fn tokens(text: &Text<'_>, abridged: Abridged<'_>) -> Vec<(Token, usize)> {
    let mut hider = Hider { text, out: Vec::new(), level: Level::default(), enclosing: Vec::new() };
    let (mut at, mut positions, mut left_out) = (0, Vec::new(), abridged.unwrap_or_default().iter().peekable());
    while at < text.len() {
        let next = if let Some(range) = left_out.next_if(|range| range.start == at) {
            range.end
        } else if let Some((list, _)) = abridged.and_then(|_| long_list(text, at)) {
            hider.value(list)
        } else {
            hider.next(at)
        };
        positions.resize(hider.out.len(), at);
        at = next;
    }
    hider.out.append(&mut hider.level.deferred);
    hider.out.into_iter().zip(positions.into_iter().chain(std::iter::repeat(at))).collect()
}

fn plain_word(value: String) -> Token {
    Token::Word(Word { value, quote_style: None, keyword: Keyword::NoKeyword })
}

impl Hider<'_> {
    fn keywords(&mut self, phrase: &str) {
        self.out.extend(phrase.split(' ').map(Token::make_keyword));
    }

    fn value(&mut self, range: Range<usize>) -> usize {
        self.out.push(Token::Placeholder(marker(range.clone())));
        range.end
    }

    fn name(&mut self, range: Range<usize>) -> usize {
        self.out.push(plain_word(marker(range.clone())));
        range.end
    }

    /// An operator with the precedence that Postgres gives all but the standard few.
    fn operator(&mut self, range: Range<usize>) -> usize {
        self.out.push(Token::CustomBinaryOperator(marker(range.clone())));
        range.end
    }

    /// A prefix is shown as a binary operator with nothing on its left.
    fn prefix(&mut self, range: Range<usize>) -> usize {
        self.value(0..0);
        self.operator(range)
    }

    /// Hiding a subquery would hide the tables that it reads.
    fn has_subquery(&self, range: Range<usize>) -> bool {
        range.into_iter().any(|at| self.text.is_any(at, &["select", "table"]))
    }

    /// Translates the tokens at `at`, and gives the position after them.
    fn next(&mut self, at: usize) -> usize {
        let text = self.text;
        if self.level.merge_condition.take_if(|on| *on == at).is_some() {
            self.out.push(Token::RParen);
        }
        match text.tokens[at].kind {
            Kind::OtherString if text.is(at + 1, "uescape") => self.value(at..(at + 3).min(text.len())),
            Kind::String if text.follows(at, &["("]) && text.follows(at - 1, &["extract"]) => self.name(at..at + 1),
            Kind::Number | Kind::String | Kind::OtherString | Kind::Parameter => self.value(at..at + 1),
            Kind::Operator => self.symbol(at),
            Kind::Punctuation | Kind::Unterminated => self.punctuation(at),
            Kind::Word | Kind::QuotedName => self.word(at),
        }
    }

    fn symbol(&mut self, at: usize) -> usize {
        let text = self.text;
        let quantified = text.is_any(at + 1, &["any", "some", "all"]) && text.is(at + 2, "(");
        self.out.push(match text.at(at) {
            "=" if !(quantified && text.is(at + 1, "all")) => Token::Eq,
            _ if quantified => return self.operator(at..at + 2),
            "<>" | "!=" => Token::Neq,
            "<" => Token::Lt,
            ">" => Token::Gt,
            "<=" => Token::LtEq,
            ">=" => Token::GtEq,
            "+" => Token::Plus,
            "-" => Token::Minus,
            "*" if text.follows(at, &["."]) && text.follows(at - 1, &[")"]) => plain_word("*".to_owned()),
            "*" => Token::Mul,
            "/" => Token::Div,
            "%" => Token::Mod,
            "^" => Token::Caret,
            "=>" => Token::RArrow,
            _ if at == 0 || text.follows(at, BEFORE_OPERAND) || text.kind(at - 1) == Some(Kind::Operator) => {
                return self.prefix(at..at + 1);
            }
            _ => return self.operator(at..at + 1),
        });
        at + 1
    }

    fn punctuation(&mut self, at: usize) -> usize {
        let ends_item = self.level.open_brackets == 0 && self.text.is_any(at, &[",", ")"]);
        if ends_item && std::mem::take(&mut self.level.in_added_list) {
            self.out.push(Token::RParen);
        }
        let token = match self.text.at(at) {
            "(" => return self.open(at),
            ")" => {
                self.out.append(&mut self.level.deferred);
                self.level = self.enclosing.pop().unwrap_or_default();
                Token::RParen
            }
            "::" => {
                self.out.push(Token::DoubleColon);
                return self.type_name(at + 1);
            }
            "[" => {
                self.level.open_brackets += 1;
                Token::LBracket
            }
            "]" => {
                self.level.open_brackets = self.level.open_brackets.saturating_sub(1);
                Token::RBracket
            }
            "," => Token::Comma,
            "." => Token::Period,
            ":" => Token::Colon,
            ":=" => Token::RArrow,
            _ => Token::Char('?'),
        };
        self.out.push(token);
        at + 1
    }

    fn open(&mut self, at: usize) -> usize {
        let text = self.text;
        // sqlparser takes any parenthesis at the start of a set for that of a list.
        let is_list =
            || text.is_any(text.step(at), &[",", ")"]) && !text.is_any(at + 1, &["select", "with", "values", "table"]);
        let starts_item = self.level.open_brackets == 0 && text.follows(at, &["(", ","]);
        if self.level.inside == Inside::Sets && starts_item && !is_list() {
            self.level.in_added_list = true;
            self.out.push(Token::LParen);
        }
        let level = Level { inside: self.inside(at), ..Level::default() };
        self.enclosing.push(std::mem::replace(&mut self.level, level));
        self.out.push(Token::LParen);
        // It knows a subquery by its first word, so one that starts with a parenthesis gets a WITH that nothing reads.
        if self.opens_nested_query(at) {
            self.keywords("WITH");
            self.name(at..at);
            self.keywords("AS");
            self.out.extend([Token::LParen, Token::make_keyword("SELECT"), Token::make_keyword("NULL"), Token::RParen]);
        }
        at + 1
    }

    /// Whether the parenthesis opens a query that starts with another, and isn't the source of an INSERT.
    fn opens_nested_query(&self, open: usize) -> bool {
        let (text, after) = (self.text, self.text.step(open + 1));
        // After a function's name, ORDER BY is an aggregate's.
        let is_call = || {
            open > 0
                && text.name(open - 1).is_some()
                && !text.follows(open, BEFORE_OPERAND)
                && !text.follows(open, &["any", "some", "array", "exists", "in"])
        };
        let follows_target = || {
            let before = (0..open).rfind(|&at| !text.is(at, "("));
            before.is_some_and(|name| text.follows(name, &["into", "as", "."]))
        };
        text.is(open + 1, "(")
            && (text.is_any(after, &["union", "intersect", "except", "limit", "offset"])
                || (text.is(after, "order") && !is_call()))
            && !follows_target()
    }

    fn inside(&self, open: usize) -> Inside {
        let text = self.text;
        if text.follows(open, &["cast"]) {
            Inside::Cast
        } else if text.follows(open, &["rollup", "cube", "sets"]) && text.follows(open - 1, &["by", ",", "grouping"]) {
            Inside::Sets
        } else if text.follows(open, &["over"]) || (self.level.in_window_clause && text.follows(open, &["as"])) {
            Inside::Window
        } else if open > 1
            && self.defines_columns(open)
            && (text.follows(open, &["as"]) && text.follows(open - 1, &[")"])
                || self.is_name(open - 1) && text.follows(open - 1, &["as", ")"]))
        {
            Inside::ColumnDefinitions
        } else {
            Inside::Other
        }
    }

    fn is_name(&self, at: usize) -> bool {
        self.text.name(at).is_some() && !is_keyword(self.text.at(at))
    }

    /// Whether the parentheses start with a name and a type.
    fn defines_columns(&self, open: usize) -> bool {
        self.text.is(open, "(")
            && self.is_name(open + 1)
            && !self.text.is(open + 1, "table")
            && (self.is_name(open + 2) || self.text.is(open + 2, "time"))
    }

    fn type_name(&mut self, at: usize) -> usize {
        let text = self.text;
        let Some(mut end) = self.base_type_end(at) else { return at };
        end = text.skip(end, &["array"]);
        while text.is(end, "[") {
            end = text.step(end);
        }
        self.name(at..end)
    }

    fn base_type_end(&self, at: usize) -> Option<usize> {
        let text = self.text;
        if let Some(end) = text.after(at, "interval") {
            return Some(self.skip_interval_fields(text.skip_parentheses(end)));
        }
        if let Some(end) = text.after_any(at, &["time", "timestamp"]) {
            return Some(text.skip(text.skip_parentheses(end), &["with time zone", "without time zone"]));
        }
        let strings = ["national character", "national char", "character", "char", "nchar", "bit"];
        let end = match text.after_any(at, &strings) {
            Some(end) => text.skip(end, &["varying"]),
            None => text.after(at, "double precision").or_else(|| Some(text.qualified_name(at)?.1))?,
        };
        Some(text.skip_parentheses(end))
    }

    fn skip_interval_fields(&self, at: usize) -> usize {
        let text = self.text;
        let Some(end) = text.after_any(at, INTERVAL_FIELDS) else { return at };
        text.skip_parentheses(if text.is(end, "to") { text.skip(end + 1, INTERVAL_FIELDS) } else { end })
    }

    fn word(&mut self, at: usize) -> usize {
        let text = self.text;
        let word = text.at(at);
        let is_label = text.follows(at, &["."])
            || (text.follows(at, &["as"]) && !text.is_any(at, &["materialized", "not"]))
            || (self.level.inside == Inside::ColumnDefinitions && text.follows(at, &["(", ","]));
        if !is_label && let Some(end) = self.assignment_target(at).or_else(|| self.special(at)) {
            return end;
        }
        self.out.push(match text.name(at) {
            Some(name) if text.kind(at) == Some(Kind::QuotedName) => Token::make_word(&name, Some('"')),
            _ if is_keyword(word) && !is_label => Token::make_keyword(word),
            _ => plain_word(word.to_owned()),
        });
        let type_follows = match self.level.inside {
            Inside::Cast => !is_label && text.is(at, "as"),
            Inside::ColumnDefinitions => text.follows(at, &["(", ","]),
            _ => false,
        };
        if type_follows { self.type_name(at + 1) } else { at + 1 }
    }

    /// `a[1] =` or `a.b =` in a SET list.
    fn assignment_target(&mut self, at: usize) -> Option<usize> {
        let text = self.text;
        if !self.level.in_assignments || !text.follows(at, &["set", ","]) || !text.is_any(at + 1, &["[", "."]) {
            return None;
        }
        let in_target = |&part: &usize| text.is_any(part, &["[", "."]) || text.follows(part, &["."]);
        let end = text.level(at + 1).find(|part| !in_target(part)).filter(|&end| text.is(end, "="))?;
        (!self.has_subquery(at..end)).then(|| self.name(at..end))
    }

    fn special(&mut self, at: usize) -> Option<usize> {
        let text = self.text;
        match text.at(at).to_ascii_lowercase().as_str() {
            "table" => {
                self.keywords("SELECT");
                self.out.push(Token::Mul);
                self.keywords("FROM");
            }
            "with" if text.follows(at, &["returning"]) && text.is(at + 1, "(") => return Some(text.step(at + 1)),
            "using"
                if self.level.merge_condition.is_none()
                    && let Some(on) = self.end_of_merged_join(at) =>
            {
                self.level.merge_condition = Some(on);
                self.out.extend([Token::make_keyword("USING"), Token::LParen]);
            }
            "isnull" => self.keywords("IS NULL"),
            "notnull" => self.keywords("IS NOT NULL"),
            "asymmetric" => {}
            "is" if text.is(text.skip(at + 1, &["not"]), "json") => {
                let end = text.skip(text.skip(at + 1, &["not"]) + 1, &["value", "array", "object", "scalar"]);
                let end = text
                    .after_any(end, &["with unique", "without unique"])
                    .map_or(end, |end| text.skip(end, &["keys"]));
                self.operator(at..end);
                self.value(0..0);
                return Some(end);
            }
            "is" if let Some(end) = text.after_any(text.skip(at + 1, &["not"]), OTHER_TESTS) => {
                self.operator(at..end);
                self.value(0..0);
                return Some(end);
            }
            word if SPECIAL_FORMS.contains(&word)
                && let Some(open) = self.special_syntax(at, word) =>
            {
                return Some(self.special_form(at, open));
            }
            "as" if text.follows(at, &[")"]) && self.defines_columns(at + 1) => {
                self.out.extend([Token::make_keyword("AS"), plain_word("record".to_owned())]);
            }
            "variadic" | "symmetric" => return Some(self.prefix(at..at + 1)),
            "like" | "ilike" | "not" => {
                let end = text.after_any(text.skip(at, &["not"]), &["like", "ilike"])?;
                return text.after_any(end, &["any (", "some (", "all ("]).map(|_| self.operator(at..end + 1));
            }
            "operator" if text.is(at + 1, "(") => {
                return Some(self.operator(at..text.skip(text.step(at + 1), &["any", "some", "all"])));
            }
            "nfc" | "nfd" | "nfkc" | "nfkd" if text.follows(at, &[","]) && text.is(at + 1, ")") => {
                return Some(self.value(at..at + 1));
            }
            "default" if !text.is(at + 1, "values") => return Some(self.value(at..at + 1)),
            "first" | "next"
                if text.follows(at, &["fetch"])
                    && text.is(at + 1, "(")
                    && !self.has_subquery(at..text.step(at + 1)) =>
            {
                self.keywords("FIRST");
                return Some(self.value(at + 1..text.step(at + 1)));
            }
            "for" => return self.locking_clause(at),
            "conflict" if text.follows(at, &["on"]) => return self.conflict_target(at + 1),
            "rows" | "range" | "groups" if self.level.inside == Inside::Window => return self.window_frame(at),
            "tablesample" => {
                let mut end = text.skip_parentheses(text.qualified_name(at + 1)?.1);
                end = text.after(end, "repeatable").map_or(end, |open| text.skip_parentheses(open));
                (!self.has_subquery(at..end)).then_some(())?;
                self.out.extend([Token::make_keyword("TABLESAMPLE"), Token::LParen]);
                self.value(at..end);
                self.out.push(Token::RParen);
                return Some(end);
            }
            word => {
                self.note_clause(at, word);
                return self.constant(at, word);
            }
        }
        Some(at + 1)
    }

    /// If this is the USING of a MERGE whose source is a join, where the MERGE's own ON is.
    fn end_of_merged_join(&self, using: usize) -> Option<usize> {
        let text = self.text;
        let clauses =
            text.level(using).find(|&at| text.after_any(at, &["when matched", "when not matched"]).is_some())?;
        let on = text.level(using).take_while(|&at| at < clauses).filter(|&at| text.is(at, "on")).last()?;
        text.find(using, "join").filter(|&join| join < on).map(|_| on)
    }

    /// The parenthesis of a call that has clauses which the parser can't read, and no query.
    fn special_syntax(&self, at: usize, word: &str) -> Option<usize> {
        let (text, open) = (self.text, if word == "collation" { self.text.after(at + 1, "for")? } else { at + 1 });
        let clauses: &[&str] = match word {
            "substring" => &["similar"],
            _ => &[":", "value", "returning", "format", "passing", "on", "with", "without", "columns"],
        };
        let is_special = word.starts_with("xml")
            || word == "collation"
            || text.level(open + 1).any(|own| text.is_any(own, clauses) && !text.follows(own, &["(", ",", "."]));
        (text.is(open, "(") && is_special && !self.has_subquery(open..text.step(open))).then_some(open)
    }

    /// Shows such a call as an ordinary one. Its arguments are all its text, and then the calls in that, which may be aggregates'.
    fn special_form(&mut self, at: usize, open: usize) -> usize {
        let (text, end) = (self.text, self.text.step(open));
        self.out.extend([plain_word(text.at(at).to_ascii_lowercase()), Token::LParen]);
        self.value(at..end);
        let mut own = open + 1;
        while own < end {
            let is_syntax = text.is_any(own, SPECIAL_FORMS)
                || text.is_any(own, &["columns", "passing", "path", "content", "document", "version"])
                || text.follows(own, &["::", "as", "returning"])
                || text.is_any(own, &["varchar", "varying", "char", "numeric", "decimal", "timestamp", "timestamptz"]);
            let Some((_, list)) =
                text.qualified_name(own).filter(|(_, list)| text.is(*list, "(") && self.is_name(own) && !is_syntax)
            else {
                own += 1;
                continue;
            };
            let mut last = text.step(list);
            while let Some(clause) = text.after_any(last, &["within group", "filter", "over"]) {
                last = text.step(clause);
            }
            self.out.push(Token::Comma);
            while own < last.min(end) {
                own = self.next(own);
            }
        }
        self.out.push(Token::RParen);
        end
    }

    fn note_clause(&mut self, at: usize, word: &str) {
        match word {
            "window" => self.level.in_window_clause = true,
            "set" => self.level.in_assignments = true,
            "from" if self.text.follows(at, &["distinct"]) => {}
            "from" | "where" => self.level.in_assignments = false,
            "returning" | "on" => {
                self.level.in_assignments = false;
                self.out.append(&mut self.level.deferred);
            }
            _ => {}
        }
    }

    /// `CURRENT_DATE` and its kin, or a string behind a type's name.
    fn constant(&mut self, at: usize, word: &str) -> Option<usize> {
        let text = self.text;
        if VALUE_WORDS.contains(&word) && !text.follows(at, &["overriding"]) {
            return Some(self.value(at..text.skip_parentheses(at + 1)));
        }
        if is_keyword(word) && word != "time" {
            return None;
        }
        let end = self.base_type_end(at).filter(|&end| text.kind(end) == Some(Kind::String))? + 1;
        Some(self.value(at..if word == "interval" { self.skip_interval_fields(end) } else { end }))
    }

    fn locking_clause(&mut self, at: usize) -> Option<usize> {
        let text = self.text;
        if let Some(end) = text.after(at, "for read only") {
            return Some(end);
        }
        let mut end = text.after_any(at + 1, &["update", "no key update", "share", "key share"])?;
        if text.is(end, "of") {
            end = text.qualified_name(end + 1)?.1;
            while text.is(end, ",") {
                end = text.qualified_name(end + 1)?.1;
            }
        }
        end = text.skip(end, &["nowait", "skip locked"]);
        self.level.deferred.extend(["FOR", "UPDATE", "OF"].map(Token::make_keyword));
        self.level.deferred.push(plain_word(marker(at..end)));
        Some(end)
    }

    fn conflict_target(&mut self, at: usize) -> Option<usize> {
        let end = self.text.find(at, "do").filter(|&end| end > at)?;
        self.keywords("CONFLICT ON CONSTRAINT");
        Some(self.name(at..end))
    }

    fn window_frame(&mut self, at: usize) -> Option<usize> {
        let text = self.text;
        if text.follows(at, &["by", ","]) || text.kind(at - 1) == Some(Kind::Operator) {
            return None;
        }
        let end = text.step(text.level(at).last()?);
        (!self.has_subquery(at..end)).then_some(())?;
        self.keywords("ROWS");
        self.value(at..end);
        self.keywords("PRECEDING");
        Some(end)
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn keywords_are_sorted_for_their_search() {
        assert!(super::KEYWORDS.split(' ').is_sorted());
    }
}
