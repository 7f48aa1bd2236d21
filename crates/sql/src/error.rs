//! Why one statement was not turned into a task.

use metasrv_types::MAX_EXPR_DEPTH;
use sqlparser::parser::ParserError;
use sqlparser::tokenizer::{Location, Token, TokenWithSpan};

use crate::ProblemKind;
use crate::limits::MAX_EXCERPT_CHARS;

pub(crate) type Result<T, E = Refusal> = std::result::Result<T, E>;

/// Ends the message of an unsupported construct, which lets its kind pass through sqlparser's untyped errors.
const UNSUPPORTED: &str = " is not supported";

#[derive(Debug)]
pub(crate) struct Refusal {
    pub kind: ProblemKind,
    /// Line 0 means not known yet.
    pub at: Location,
    pub message: String,
}

impl Refusal {
    pub fn syntax(at: Location, message: impl Into<String>) -> Self {
        Self { kind: ProblemKind::Syntax, at, message: message.into() }
    }

    pub fn expected(what: &str, found: &TokenWithSpan) -> Self {
        let text = match &found.token {
            Token::EOF => "the end of the statement".to_owned(),
            token => excerpt(&token.to_string()),
        };
        Self::syntax(found.span.start, format!("syntax error: expected {what}, found {text}"))
    }

    pub fn unsupported(at: Location, what: impl std::fmt::Display) -> Self {
        Self { kind: ProblemKind::Unsupported, at, message: format!("{what}{UNSUPPORTED}") }
    }

    pub fn too_large(at: Location, message: String) -> Self {
        Self { kind: ProblemKind::TooLarge, at, message }
    }

    pub fn too_deep(at: Location) -> Self {
        Self::too_large(at, format!("an expression is nested more than {MAX_EXPR_DEPTH} levels deep: simplify it"))
    }

    /// Supplies the position, if it is not known yet.
    pub fn or_at(self, at: Location) -> Self {
        if self.at.line == 0 { Self { at, ..self } } else { self }
    }

    /// Adds the user's next move to the message.
    pub fn hint(mut self, hint: &str) -> Self {
        self.message = format!("{}: {hint}", self.message);
        self
    }
}

impl From<Refusal> for ParserError {
    fn from(refusal: Refusal) -> Self {
        Self::ParserError(format!("{}{}", refusal.message, refusal.at))
    }
}

impl From<ParserError> for Refusal {
    fn from(error: ParserError) -> Self {
        let (ParserError::ParserError(text) | ParserError::TokenizerError(text)) = error else {
            return Self::too_deep(Location::empty());
        };
        let (message, at) = split_location(&text).unwrap_or((&text, Location::empty()));
        if let Some(what) = message.strip_suffix(UNSUPPORTED) {
            return Self::unsupported(at, what);
        }
        match message.strip_prefix("Expected: ").and_then(|rest| rest.split_once(", found: ")) {
            Some((what, "EOF")) => Self::expected(what, &TokenWithSpan::at(Token::EOF, at, at)),
            Some((what, found)) => Self::syntax(at, format!("syntax error: expected {what}, found {}", excerpt(found))),
            None if message.starts_with("syntax error") => Self::syntax(at, message),
            None => Self::syntax(at, format!("syntax error: {}", excerpt(message))),
        }
    }
}

/// sqlparser gives a position only as the tail of its message.
fn split_location(text: &str) -> Option<(&str, Location)> {
    let (message, position) = text.rsplit_once(" at Line: ")?;
    let (line, column) = position.split_once(", Column: ")?;
    Some((message, Location::new(line.parse().ok()?, column.parse().ok()?)))
}

/// Whether a password could come next, in a URL or as an option's value.
fn precedes_password(shown: &str, next: char) -> bool {
    let ends_with = |word: &str| {
        let start = shown.trim_end().len().checked_sub(word.len());
        start.and_then(|start| shown.trim_end().get(start..)).is_some_and(|end| end.eq_ignore_ascii_case(word))
    };
    let opens_value = matches!(next, '=' | '\'' | '"' | '$') || (shown.ends_with(' ') && "EeUu".contains(next));
    ends_with("://") || opens_value && (ends_with("password") || ends_with("password_secret"))
}

/// The start of `text`, on one line. It stops short of anything that could be a password.
pub(crate) fn excerpt(text: &str) -> String {
    let mut short = String::with_capacity(text.len().min(MAX_EXCERPT_CHARS + 3));
    let mut length = 0;
    for character in text.chars() {
        let blank = character.is_whitespace() || character.is_control();
        if blank && (short.is_empty() || short.ends_with(' ')) {
            continue;
        }
        if length == MAX_EXCERPT_CHARS || precedes_password(&short, character) {
            short.push_str("...");
            break;
        }
        short.push(if blank { ' ' } else { character });
        length += 1;
    }
    short.truncate(short.trim_end().len());
    short
}
