//! The phrases of SQL that the two databases spell differently.

use std::fmt::Display;

use super::{Statement, sql};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Dialect {
    Sqlite,
    Postgres,
}

impl Dialect {
    /// A query that gives `items` as one JSON array a row. `rest` starts at its `FROM`.
    pub fn select(self, items: impl Display, rest: impl Display) -> Statement {
        sql(format!("SELECT {} {rest}", self.array(items)))
    }

    /// A JSON array of `items`, nulls included.
    pub fn array(self, items: impl Display) -> String {
        match self {
            Self::Sqlite => format!("json_array({items})"),
            Self::Postgres => format!("json_build_array({items})"),
        }
    }

    /// A JSON array of `item` in every row, which is empty where there are none.
    pub fn aggregate(self, item: impl Display) -> String {
        match self {
            Self::Sqlite => format!("coalesce(json_group_array({item}), '[]')"),
            Self::Postgres => format!("coalesce(json_agg({item}), '[]')"),
        }
    }

    /// For an insert whose failure ends the transaction, so that SQLite need not copy pages to undo it.
    pub fn insert_into(self) -> &'static str {
        match self {
            Self::Sqlite => "INSERT OR FAIL INTO",
            Self::Postgres => "INSERT INTO",
        }
    }

    /// Where `part` first is in `text`, from 1, or else 0.
    pub fn position(self, text: &str, part: &str) -> String {
        match self {
            Self::Sqlite => format!("instr({text}, {part})"),
            Self::Postgres => format!("strpos({text}, {part})"),
        }
    }

    /// Whether `column` is among the integers of one value, which is a JSON array.
    pub fn is_among(self, column: &str) -> String {
        match self {
            Self::Sqlite => format!("{column} IN (SELECT value FROM json_each(?))"),
            Self::Postgres => format!("{column} = ANY (translate(?, '[]', '{{}}')::bigint[])"),
        }
    }

    /// Whether `column` is among the texts of one value, which is a JSON array.
    pub fn is_among_texts(self, column: &str) -> String {
        match self {
            Self::Sqlite => self.is_among(column),
            Self::Postgres => {
                format!("{column} = ANY (ARRAY(SELECT json_array_elements_text(?::json)))")
            }
        }
    }

    /// The text of a field of the JSON object in `column`.
    pub fn text_field(self, column: &str, field: &str) -> String {
        format!("{} ->> '{field}'", self.as_json(column))
    }

    /// A query of the texts in a field, which is an array, of the JSON object in `column`.
    pub fn texts_in_field(self, column: &str, field: &str) -> String {
        let array = format!("{} -> '{field}'", self.as_json(column));
        match self {
            Self::Sqlite => format!("SELECT value FROM json_each({array})"),
            Self::Postgres => format!("SELECT value FROM json_array_elements_text({array})"),
        }
    }

    fn as_json(self, column: &str) -> String {
        match self {
            Self::Sqlite => column.to_owned(),
            // It parses no JSON that has an escaped NUL, which a master's diagnostics may.
            Self::Postgres => format!(r"replace({column}, '\u0000', '\ufffd')::json"),
        }
    }
}
