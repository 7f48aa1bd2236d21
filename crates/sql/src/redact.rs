//! A statement's text as history may keep it: as it was sent, but without an INSERT's values and without passwords.
//!
//! It goes by tokens and not by grammar, so it also covers the statements that are skipped.

use sqlparser::tokenizer::Token;

use crate::lexer::Lexer;
use crate::parse::is_word;
use crate::passwords::{MASK, mask_passwords};

pub(crate) const LEFT_OUT: &str = "...";

pub(crate) fn redact(statement: &str, backslash_escapes: bool) -> String {
    let lowercase = statement.to_ascii_lowercase();
    if !["insert", "password", "://", "\\"].iter().any(|sign| lowercase.contains(sign)) {
        return statement.to_owned();
    }
    let mut lexer = Lexer::new(statement);
    lexer.backslash_escapes = backslash_escapes;
    Redactor { lexer, is_block: false }.run()
}

struct Redactor<'a> {
    lexer: Lexer<'a>,
    /// The text is the body of a `DO`. Blocks inside that body are not opened, which bounds the recursion.
    is_block: bool,
}

/// A token, with its text and the blanks and comments before it. The token is `None` if it cannot be read.
struct Lexeme<'a> {
    blanks: &'a str,
    text: &'a str,
    token: Option<Token>,
}

impl<'a> Redactor<'a> {
    fn next(&mut self) -> Lexeme<'a> {
        let start = self.lexer.rest();
        // A comment that is never closed takes the rest of the text, and the next token is the end.
        let _ = self.lexer.skip_blanks();
        let (blanks, rest) = start.split_at(start.len() - self.lexer.rest().len());
        let token = self.lexer.token().ok().map(|token| token.token);
        Lexeme { blanks, text: &rest[..rest.len() - self.lexer.rest().len()], token }
    }

    fn run(mut self) -> String {
        let mut kept = String::new();
        let (mut previous, mut in_insert, mut in_do, mut after_password) = (Token::EOF, false, false, false);
        loop {
            let Lexeme { blanks, text, token } = self.next();
            kept += &mask_passwords(blanks);
            let Some(token) = token else {
                kept += LEFT_OUT;
                continue;
            };
            match &token {
                Token::EOF => return kept,
                Token::LParen if in_insert && is_word(&previous, "VALUES") => {
                    kept += LEFT_OUT;
                    self.skip_rows();
                }
                Token::SingleQuotedString(_)
                | Token::SingleQuotedByteStringLiteral(_)
                | Token::HexStringLiteral(_)
                | Token::Number(..)
                    if in_insert =>
                {
                    kept += LEFT_OUT;
                }
                Token::SingleQuotedString(value) if after_password && !value.is_empty() => {
                    kept.extend(["'", MASK, "'"])
                }
                Token::SingleQuotedString(body) if in_do && !self.is_block => {
                    kept += &respell(text, body, &Redactor { lexer: Lexer::new(body), is_block: true }.run());
                }
                Token::SingleQuotedString(value) => kept += &respell(text, value, &mask_passwords(value)),
                Token::Word(word) if word.quote_style.is_some() => kept += &mask_passwords(text),
                _ => kept += text,
            }
            // The second form is MERGE's. `GRANT INSERT` and `AFTER INSERT` insert nothing.
            in_insert |= is_word(&previous, "INSERT") && is_word(&token, "INTO")
                || is_word(&previous, "THEN") && is_word(&token, "INSERT");
            in_insert &= token != Token::SemiColon;
            in_do |= previous == Token::EOF && is_word(&token, "DO");
            after_password = is_word(&token, "PASSWORD") || after_password && token == Token::Eq;
            previous = token;
        }
    }

    /// Moves past `row), (row), ...`.
    fn skip_rows(&mut self) {
        let mut depth = 1_usize;
        loop {
            match self.next().token {
                Some(Token::EOF) => return,
                Some(Token::LParen) => depth += 1,
                Some(Token::RParen) => depth -= 1,
                _ => {}
            }
            if depth == 0 {
                let end_of_row = self.lexer.clone();
                if self.next().token != Some(Token::Comma) || self.next().token != Some(Token::LParen) {
                    self.lexer = end_of_row;
                    return;
                }
                depth = 1;
            }
        }
    }
}

/// The string literal `text`, whose value is `old`, with the value `new`. It keeps its quoting if it has no escapes.
fn respell(text: &str, old: &str, new: &str) -> String {
    match text.contains(old) {
        _ if old == new => text.to_owned(),
        true => text.replacen(old, new, 1),
        false => format!("'{}'", new.replace('\'', "''")),
    }
}
