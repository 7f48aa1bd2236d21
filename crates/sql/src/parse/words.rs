//! Additions to sqlparser's token cursor: phrases, PostgreSQL's names, and simple literals.

use sqlparser::parser::Parser;
use sqlparser::tokenizer::{Location, Token, Word};

use crate::error::{Refusal, Result};
use crate::limits::MAX_IDENTIFIER_BYTES;

/// Words that name nothing unless they are quoted, sorted.
#[rustfmt::skip]
const RESERVED: &[&str] = &[
    "all", "analyse", "analyze", "and", "any", "array", "as", "asc", "asymmetric", "both", "case", "cast", "check",
    "collate", "column", "constraint", "create", "current_catalog", "current_date", "current_role", "current_time",
    "current_timestamp", "current_user", "default", "deferrable", "desc", "distinct", "do", "else", "end", "except",
    "false", "fetch", "for", "foreign", "from", "grant", "group", "having", "in", "initially", "intersect", "into",
    "lateral", "leading", "limit", "localtime", "localtimestamp", "not", "null", "offset", "on", "only", "or", "order",
    "placing", "primary", "references", "returning", "select", "session_user", "some", "symmetric", "table", "then",
    "to", "trailing", "true", "union", "unique", "user", "using", "variadic", "when", "where", "window", "with",
];

/// Words that may name a function or a type but nothing else, sorted.
#[rustfmt::skip]
const FUNCTIONS_ONLY: &[&str] = &[
    "authorization", "binary", "collation", "concurrently", "cross", "current_schema", "freeze", "full", "ilike",
    "inner", "is", "isnull", "join", "left", "like", "natural", "notnull", "outer", "overlaps", "right", "similar",
    "tablesample", "verbose",
];

fn is_among(word: &Word, sorted: &[&str]) -> bool {
    let folded = || word.value.bytes().map(|byte| byte.to_ascii_lowercase());
    word.quote_style.is_none() && sorted.binary_search_by(|known| known.bytes().cmp(folded())).is_ok()
}

pub(super) fn is_reserved(word: &Word) -> bool {
    is_among(word, RESERVED)
}

pub(crate) fn is_word(token: &Token, text: &str) -> bool {
    matches!(token, Token::Word(word) if word.quote_style.is_none() && word.value.eq_ignore_ascii_case(text))
}

/// Folds an unquoted name to lower case, and cuts any name to 63 bytes.
pub(crate) fn fold(text: &str, quote_style: Option<char>) -> String {
    let end = (0..=MAX_IDENTIFIER_BYTES.min(text.len())).rfind(|&end| text.is_char_boundary(end)).unwrap_or(0);
    if quote_style.is_some() { text[..end].to_owned() } else { text[..end].to_ascii_lowercase() }
}

/// A phrase is key words separated by single spaces. They are matched as text, since sqlparser lacks some of them.
pub(super) trait Words {
    fn here(&self) -> Location;
    fn sees(&self, phrase: &str) -> bool;
    fn sees_token(&self, token: &Token) -> bool;
    fn eat(&mut self, phrase: &str) -> bool;
    /// Takes the first of the phrases that stands here, and returns its value.
    fn choose<T: Copy>(&mut self, phrases: &[(&str, T)]) -> Option<T>;
    fn eat_any(&mut self, phrases: &[&str]) -> bool;
    fn expect(&mut self, phrase: &str) -> Result<()>;
    /// Refuses the first of the phrases that stands here as unsupported.
    fn refuse(&self, phrases: &[&str]) -> Result<()>;
    /// Likewise, for phrases that mean little without the `statement` that they are part of.
    fn refuse_in(&self, statement: &str, phrases: &[&str]) -> Result<()>;
    fn unexpected<T>(&self, wanted: &str) -> Result<T>;
    /// Any word, as may follow a dot.
    fn label(&mut self) -> Result<String>;
    /// A word that is not reserved.
    fn name(&mut self) -> Result<String>;
    /// One to `most` names joined by dots.
    fn dotted_name(&mut self, most: usize) -> Result<Vec<String>>;
    fn string(&mut self) -> Result<String>;
    fn integer(&mut self) -> Result<i64>;
}

impl Words for Parser<'_> {
    fn here(&self) -> Location {
        self.peek_token_ref().span.start
    }

    fn sees(&self, phrase: &str) -> bool {
        let Token::Word(first) = &self.peek_token_ref().token else { return false };
        // Most phrases that are tried fail on their first letter.
        first.value.bytes().next().map(|byte| byte.to_ascii_uppercase()) == phrase.bytes().next()
            && phrase.split(' ').enumerate().all(|(index, word)| is_word(&self.peek_nth_token_ref(index).token, word))
    }

    fn sees_token(&self, token: &Token) -> bool {
        self.peek_token_ref().token == *token
    }

    fn eat(&mut self, phrase: &str) -> bool {
        let found = self.sees(phrase);
        if found {
            phrase.split(' ').for_each(|_| self.advance_token());
        }
        found
    }

    fn choose<T: Copy>(&mut self, phrases: &[(&str, T)]) -> Option<T> {
        phrases.iter().find(|(phrase, _)| self.eat(phrase)).map(|(_, value)| *value)
    }

    fn eat_any(&mut self, phrases: &[&str]) -> bool {
        phrases.iter().any(|phrase| self.eat(phrase))
    }

    fn expect(&mut self, phrase: &str) -> Result<()> {
        phrase.split(' ').try_for_each(|word| if self.eat(word) { Ok(()) } else { self.unexpected(word) })
    }

    fn refuse(&self, phrases: &[&str]) -> Result<()> {
        phrases
            .iter()
            .find(|phrase| self.sees(phrase))
            .map_or(Ok(()), |phrase| Err(Refusal::unsupported(self.here(), phrase)))
    }

    fn refuse_in(&self, statement: &str, phrases: &[&str]) -> Result<()> {
        self.refuse(phrases)
            .map_err(|refusal| Refusal { message: format!("{statement} ... {}", refusal.message), ..refusal })
    }

    fn unexpected<T>(&self, wanted: &str) -> Result<T> {
        Err(Refusal::expected(wanted, self.peek_token_ref()))
    }

    fn label(&mut self) -> Result<String> {
        let Token::Word(word) = &self.peek_token_ref().token else { return self.unexpected("a name") };
        let name = fold(&word.value, word.quote_style);
        self.advance_token();
        Ok(name)
    }

    fn name(&mut self) -> Result<String> {
        match &self.peek_token_ref().token {
            Token::Word(word) if is_reserved(word) || is_among(word, FUNCTIONS_ONLY) => {
                Err(Refusal::expected("a name", self.peek_token_ref()).hint("a reserved word needs double quotes"))
            }
            _ => self.label(),
        }
    }

    fn dotted_name(&mut self, most: usize) -> Result<Vec<String>> {
        // The default database is printed without quotes, although its name is reserved.
        let is_default = self.sees("DEFAULT") && self.peek_nth_token_ref(1).token == Token::Period;
        let mut parts = vec![if is_default { self.label()? } else { self.name()? }];
        while self.sees_token(&Token::Period) {
            if parts.len() == most {
                return Err(Refusal::syntax(self.here(), "syntax error: too many dots in a name"));
            }
            self.advance_token();
            parts.push(self.label()?);
        }
        Ok(parts)
    }

    fn string(&mut self) -> Result<String> {
        let Token::SingleQuotedString(text) = &self.peek_token_ref().token else { return self.unexpected("a string") };
        let text = text.clone();
        self.advance_token();
        Ok(text)
    }

    fn integer(&mut self) -> Result<i64> {
        let negative = !self.consume_token(&Token::Plus) && self.consume_token(&Token::Minus);
        let value = match &self.peek_token_ref().token {
            Token::Number(digits, _) => digits.parse::<i128>().ok(),
            _ => None,
        };
        match value.and_then(|value| i64::try_from(if negative { -value } else { value }).ok()) {
            Some(value) => {
                self.advance_token();
                Ok(value)
            }
            None => self.unexpected("an integer of at most 64 bits"),
        }
    }
}
