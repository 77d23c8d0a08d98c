CREATE TABLE branches (name text PRIMARY KEY);
CREATE TABLE members (id bigint PRIMARY KEY, email text NOT NULL CONSTRAINT one_email UNIQUE);
CREATE TABLE loans (
    id bigserial PRIMARY KEY,
    member bigint NOT NULL REFERENCES members,
    branch text REFERENCES branches,
    day date NOT NULL
);
CREATE TABLE fines (loan bigint REFERENCES loans, member bigint NOT NULL, cents integer);
CREATE TABLE reminders (loan bigint CONSTRAINT reminded_of REFERENCES loans);
CREATE TABLE sponsors (member bigint CONSTRAINT a_member REFERENCES members, sponsor bigint CONSTRAINT b_sponsor REFERENCES members);
CREATE TABLE settings (name text PRIMARY KEY);
